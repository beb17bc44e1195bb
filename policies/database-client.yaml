# A Wasm client of PostgreSQL or MySQL on a private network, with its credentials in /etc/database.
# A native program cannot have the rules for names.
version: 1
name: database-client
allow:
  fs: ["?/etc/database:ro"]
  net:
    - "connect tcp 10.0.0.0/8:5432; connect tcp 10.0.0.0/8:3306"
    - "connect tcp 172.16.0.0/12:5432; connect tcp 172.16.0.0/12:3306"
    - "connect tcp 192.168.0.0/16:5432; connect tcp 192.168.0.0/16:3306"
    - "connect tcp *.svc.cluster.local:5432; connect tcp *.svc.cluster.local:3306"
capabilities: []

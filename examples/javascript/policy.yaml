version: 1
allow:
  net:
    # The only server whose pages may be fetched. A real service would name its sites, as in
    # "connect tcp *.example.com:443".
    - "connect tcp 127.0.0.1:8001"

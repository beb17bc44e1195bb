---
# A comment
version: 1
name: web
allow:
  fs: &files ["/srv:ro", "?/var/*/log:rw"] # Another
  net: connect tcp 10.0.0.0/8:5432
  dev: [null]
deny: {fs: ["/srv/private:*"], ipc: [ptrace]}
audit: {fs: *files}
startup:
  fs: |
    /key:R
taint: {net: ["bind tcp *:*"]}
functions: {check_login: {fs: ["/passwd:R"]}}
capabilities: [CHOWN]

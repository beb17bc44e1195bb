name: web
defaultTaint: false
taint:
  - net: server
allow:
  - file: {pathname: /etc/web/*.conf, access: rwa}
  - fs: {path: /srv, access: readOnly}
  - dev: random
  - numberedDevice: {major: 1, minor: 3, access: rw}
  - net: [server, send, recv]
  - ipc: db
  - signal: {to: db, signals: [sigHup]}
  - capability: [netBindService]
restrictions:
  - file: {path: /srv/key, access: any}

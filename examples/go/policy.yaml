version: 1
allow:
  fs:
    - "/data/logs:ro"
    - "/data/reports:rw"

version: 1
allow:
  fs:
    - "/app/templates:ro"   # from the image
    - "/data/products:ro"   # from the volume, which also has the orders

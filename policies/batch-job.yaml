# A job that reads /input, writes /output and has no network.
version: 1
name: batch-job
allow:
  fs: ["/input:ro", "/output:rw", "?/tmp:rw"]

# An HTTP component that serves the files in /srv, less any repository or .env file among them.
version: 1
name: static-site
allow:
  fs: ["/srv:ro"]
deny:
  fs: ["?/srv/**/.git:*", "?/srv/**/.env:*"]
capabilities: []

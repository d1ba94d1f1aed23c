# A SuperLink and three SuperNodes. Whoever reaches the port can run code on every node,
# so it is published on loopback only.
name: fbftl-superlink

x-fbftl: &fbftl
  image: fbftl-flwr:local
  pull_policy: build
  build: { context: .., dockerfile: docker/Dockerfile }
  init: true

services:
  server:
    <<: *fbftl
    command: >-
      flower-superlink --insecure --disable-runtime-dependency-installation
      --host ${BIND:-0.0.0.0} --port ${PORT:-8000}
    ports: ["127.0.0.1:${PORT:-8000}:${PORT:-8000}"]
    volumes: ["runs:/runs", "cache:/cache"]
  client-0:
    <<: *fbftl
    command: >-
      flower-supernode --insecure --superlink ${SERVER:-server}:${PORT:-8000}
      --port ${NODE_PORT_0:-9094} --node-config "partition-id=0 num-partitions=3"
    volumes: ["cache-0:/cache"]
    depends_on: [server]
  client-1:
    <<: *fbftl
    command: >-
      flower-supernode --insecure --superlink ${SERVER:-server}:${PORT:-8000}
      --port ${NODE_PORT_1:-9094} --node-config "partition-id=1 num-partitions=3"
    volumes: ["cache-1:/cache"]
    depends_on: [server]
  client-2:
    <<: *fbftl
    command: >-
      flower-supernode --insecure --superlink ${SERVER:-server}:${PORT:-8000}
      --port ${NODE_PORT_2:-9094} --node-config "partition-id=2 num-partitions=3"
    volumes: ["cache-2:/cache"]
    depends_on: [server]

volumes:
  runs:
  cache:
  cache-0:
  cache-1:
  cache-2:

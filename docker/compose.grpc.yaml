# A server and three clients over gRPC. No port is published, and the network has no way out.
name: fbftl-grpc

x-fbftl: &fbftl
  image: fbftl-flwr:local
  pull_policy: build
  build: { context: .., dockerfile: docker/Dockerfile }
  init: true

services:
  server:
    <<: *fbftl
    command: >-
      fbftl server --set clients.count=3 --set rounds=${ROUNDS:-10} --insecure
      --address ${BIND:-0.0.0.0}:${PORT:-9092} --out ${OUT:-/runs} --resume
    volumes: ["runs:/runs", "cache:/cache"]
  client-0:
    <<: *fbftl
    command: >-
      fbftl client --set clients.count=3 --insecure
      --address ${SERVER:-server}:${PORT:-9092} --partition 0
    volumes: ["cache-0:/cache"]
  client-1:
    <<: *fbftl
    command: >-
      fbftl client --set clients.count=3 --insecure
      --address ${SERVER:-server}:${PORT:-9092} --partition 1
    volumes: ["cache-1:/cache"]
  client-2:
    <<: *fbftl
    command: >-
      fbftl client --set clients.count=3 --insecure
      --address ${SERVER:-server}:${PORT:-9092} --partition 2
    volumes: ["cache-2:/cache"]

networks:
  default: { internal: true }

volumes:
  runs:
  cache:
  cache-0:
  cache-1:
  cache-2:

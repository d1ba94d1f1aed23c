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
    volumes: ["runs:/runs"]
  client-0:
    <<: *fbftl
    command: >-
      fbftl client --set clients.count=3 --insecure
      --address ${SERVER:-server}:${PORT:-9092} --partition 0
  client-1:
    <<: *fbftl
    command: >-
      fbftl client --set clients.count=3 --insecure
      --address ${SERVER:-server}:${PORT:-9092} --partition 1
  client-2:
    <<: *fbftl
    command: >-
      fbftl client --set clients.count=3 --insecure
      --address ${SERVER:-server}:${PORT:-9092} --partition 2

networks:
  default: { internal: true }

volumes:
  runs:

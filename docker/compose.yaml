# docker compose -f docker/compose.yaml run --rm demo
name: pg-deputy

services:
  demo:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: demo
    # The development issuer asks for no password, so the whole demo listens only on loopback.
    network_mode: host
    init: true
    stdin_open: true
    tty: true
    environment:
      - OPENAI_BASE_URL
      - OPENAI_MODEL
      - OPENAI_API_KEY

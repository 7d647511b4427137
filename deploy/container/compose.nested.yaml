# A node in a container, whose jobs run in an engine of its own. See docs/reference/install.md.
services:
  engine:
    image: ${ENGINE_IMAGE:-docker:28-dind}
    # Naming dockerd keeps the image from listening on TCP too.
    command: [dockerd, --host=unix:///run/engine/docker.sock]
    privileged: true
    restart: unless-stopped
    volumes: [engine:/var/lib/docker, socket:/run/engine, state:/var/lib/muster-container]
  node:
    build: {context: ../.., dockerfile: deploy/container/Dockerfile, args: [BASE]}
    hostname: ${NODE_NAME:?name the node in NODE_NAME}
    init: true
    # Its helpers make each tree as the job's user, inside folders that are closed to that user.
    cap_add: [DAC_READ_SEARCH]
    restart: unless-stopped
    depends_on: [engine]
    environment:
      MUSTER_IMAGE: ${JOB_IMAGE:?name the image for jobs in JOB_IMAGE}
      MUSTER_DOCKER_HOST: /run/engine/docker.sock
    secrets: [token]
    volumes: [socket:/run/engine, state:/var/lib/muster-container]

secrets:
  token:
    file: ${TOKEN_FILE:?name the file with the token in TOKEN_FILE}

volumes:
  engine:
  socket:
  state:

# A node in a container, whose jobs run beside it on the host's engine. See docs/reference/install.md.
services:
  node:
    build: {context: ../.., dockerfile: deploy/container/Dockerfile, args: [BASE]}
    hostname: ${NODE_NAME:?name the node in NODE_NAME}
    init: true
    # Its helpers make each tree as the job's user, inside folders that are closed to that user.
    cap_add: [DAC_READ_SEARCH]
    restart: unless-stopped
    environment:
      MUSTER_IMAGE: ${JOB_IMAGE:?name the image for jobs in JOB_IMAGE}
      MUSTER_HOME: ${NODE_HOME:-/var/lib/muster-container}
    secrets: [token]
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      # The same path on both sides, since the engine mounts folders from it into each job's container.
      - ${NODE_HOME:-/var/lib/muster-container}:${NODE_HOME:-/var/lib/muster-container}

secrets:
  token:
    file: ${TOKEN_FILE:?name the file with the token in TOKEN_FILE}

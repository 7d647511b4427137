# Two hubs on PostgreSQL and an S3 server, all on one machine. See docs/reference/scaling.md.
x-hub: &hub
  build: {context: ../.., dockerfile: deploy/hubs/Dockerfile, args: [BASE]}
  init: true
  restart: unless-stopped
  networks: [default, stores]
  depends_on:
    database: {condition: service_healthy}
    bucket: {condition: service_healthy}

x-keys: &keys
  AWS_ACCESS_KEY_ID: muster
  AWS_SECRET_ACCESS_KEY: ${STORE_PASSWORD:?give the stores a password in STORE_PASSWORD}

x-settings: &settings
  <<: *keys
  MUSTER_MASTER_KEY: ${MASTER_KEY:?put the output of `openssl rand -hex 32` in MASTER_KEY, and keep it}
  # Without TLS, since only these containers are on that network.
  MUSTER_DATABASE: postgres://muster@database/muster?sslmode=disable
  PGPASSWORD: ${STORE_PASSWORD}
  MUSTER_BLOBS: s3://muster/hub
  AWS_ENDPOINT_URL: http://bucket:8333
  AWS_ALLOW_HTTP: "true"

services:
  hub-1:
    <<: *hub
    environment:
      <<: *settings
      MUSTER_ADVERTISE: ${HUB_HOST:?put the name by which nodes reach this machine in HUB_HOST}:${PORT_1:-7411}
    ports: ["${BIND:-0.0.0.0}:${PORT_1:-7411}:7411"]
    volumes: [hub-1:/var/lib/muster-hub]
  hub-2:
    <<: *hub
    environment:
      <<: *settings
      MUSTER_ADVERTISE: ${HUB_HOST}:${PORT_2:-7412}
    ports: ["${BIND:-0.0.0.0}:${PORT_2:-7412}:7411"]
    volumes: [hub-2:/var/lib/muster-hub]
  database:
    image: ${DATABASE_IMAGE:-postgres:17}
    restart: unless-stopped
    networks: [stores]
    environment:
      POSTGRES_USER: muster
      POSTGRES_PASSWORD: ${STORE_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 60
  bucket:
    image: ${BUCKET_IMAGE:-chrislusf/seaweedfs:4.18}
    restart: unless-stopped
    # Its other ports ask for no key.
    networks: [stores]
    environment: *keys
    entrypoint: [weed]
    command: [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false, -volume.max=0,
      -master.volumeSizeLimitMB=1024, -s3, -s3.ip.bind=0.0.0.0]
    volumes: [bucket:/data]
    healthcheck:
      # It makes the bucket, and has each write flushed before it is answered.
      test:
        - CMD-SHELL
        - >-
          [ -e /data/ready ] || { printf '%s\n' 's3.bucket.create -name muster'
          'fs.configure -locationPrefix /buckets/muster/ -fsync -apply' s3.bucket.list
          | weed shell | grep -q 'muster.*size' && touch /data/ready; }
      interval: 3s
      retries: 60

networks:
  stores: {internal: true}

volumes:
  hub-1:
  hub-2:
  database:
  bucket:

# A workbench. `muster container up` fills this in and writes it anew each time.
services:
  workbench:
    image: {{image}}
    container_name: {{project}}
    hostname: workbench
    restart: unless-stopped
    # These three are for the browser in the image.
    shm_size: 2g
    cap_add: [SYS_ADMIN, SYS_PTRACE]
    security_opt: ["seccomp=unconfined"]
    ports: {{ports}}
    extra_hosts: ["host.docker.internal:host-gateway"]
    environment:
      PUID: {{uid}}
      PGID: {{gid}}
      TZ: {{zone}}
    volumes:
      - type: bind
        source: {{logins}}
        target: /home/claude/.claude
        # It is the default. Naming it makes Compose take a path with a colon in it.
        bind: {propagation: rprivate}
      - type: bind
        source: {{workspace}}
        target: /workspace
        bind: {propagation: rprivate}
      # The web UI's database, which needs a file system that can lock.
      - type: volume
        source: cloudcli
        target: /home/claude/.cloudcli
volumes:
  cloudcli: {}

# The lab: docker compose up. Evidence appears in lab/archive. docs/lab.md has the rest.
name: pidcap

x-part: &part
  image: pidcap-lab
  # The kafka service builds it.
  pull_policy: never
  entrypoint: /usr/lib/pidcap/lab/start
  environment: [PIDCAP_JAVA_OPTIONS]
  init: true
  restart: on-failure
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-often: &often
  interval: 2s
  timeout: 5s
  retries: 5
  start_period: 3m

# A probe records its own PID and cgroup namespaces, so each container is a host.
x-host: &host
  <<: *part
  cgroup: private
  cap_drop: []
  cap_add: [SYS_ADMIN, NET_ADMIN]
  # The probe reads its login after it has dropped the capability to read any file.
  group_add: [pidcap]
  # Docker's AppArmor profile denies mounting cgroup2, and its SELinux type denies loading BPF programs.
  security_opt: ["no-new-privileges:true", "apparmor:unconfined", "label:disable"]
  stop_grace_period: 40s
  healthcheck:
    <<: *often
    test: [CMD, curl, -sf, "http://127.0.0.1:9464/health"]

services:
  # Clients on this machine log in with -F lab/archive-keys/reader.properties.
  kafka:
    <<: *part
    build: .
    command: kafka
    user: pidcap
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/data", "back-end-logins:/lab/back-end-logins", "probe-login:/lab/probe-login", "marker:/lab/marker"]
    healthcheck:
      <<: *often
      test: [CMD, bash, -c, "</dev/tcp/kafka/19092"]

  # https://localhost:8081, with the client certificate lab/archive-keys/flink.p12.
  jobmanager:
    <<: *part
    command: jobmanager
    user: pidcap
    ports: ["127.0.0.1:8081:8081"]
    volumes: ["flink:/data", "back-end-logins:/lab/back-end-logins:ro", "marker:/lab/marker"]
    depends_on:
      kafka: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "/usr/lib/pidcap/lab/start list-jobs | grep -q '\"state\":\"RUNNING\"'"]

  taskmanager:
    <<: *part
    command: taskmanager
    user: pidcap
    volumes: ["flink:/data", "back-end-logins:/lab/back-end-logins:ro", "marker:/lab/marker"]
    depends_on: [jobmanager]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "/usr/lib/pidcap/lab/start list-jobs | grep -q '\"running\":[1-9]'"]

  archiver:
    <<: *part
    command: archiver
    # To become the evidence's owner, and then be told to stop.
    cap_add: [CHOWN, SETUID, SETGID, KILL]
    volumes:
      - ./lab/archive:/archive:z
      - ./lab/archive-keys:/keys:z
      - back-end-logins:/lab/back-end-logins:ro
      # The evidence is given to whoever owns this file.
      - ./docker-compose.yml:/owner:ro,z
    depends_on:
      jobmanager: {condition: service_healthy}
      taskmanager: {condition: service_healthy}
    stop_grace_period: 40s
    healthcheck:
      <<: *often
      test: [CMD, curl, -sf, "http://127.0.0.1:9465/health"]

  # https://localhost:9470, with the token in lab/archive-keys/console/owner-token.
  console:
    <<: *part
    command: console
    cap_add: [CHOWN, SETUID, SETGID, KILL]
    ports: ["127.0.0.1:9470:9470"]
    volumes:
      - ./lab/archive:/archive:ro,z
      - ./lab/archive-keys/console:/state:z
      - marker:/lab/marker
      - ./docker-compose.yml:/owner:ro,z
    depends_on:
      archiver: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, curl, -sfk, "https://127.0.0.1:9470/"]

  # Somebody else's server, which has no probe.
  outside:
    <<: *part
    command: outside
    user: pidcap
    healthcheck:
      <<: *often
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/8080"]

  web:
    <<: *host
    command: web
    hostname: web
    volumes: ["web:/var/spool/pidcap", "probe-login:/lab/probe-login:ro"]
    depends_on:
      archiver: {condition: service_healthy}
      outside: {condition: service_healthy}

  laptop:
    <<: *host
    command: laptop
    hostname: laptop
    volumes: ["laptop:/var/spool/pidcap", "probe-login:/lab/probe-login:ro"]
    depends_on:
      web: {condition: service_healthy}

  # docker compose --profile machine up: everything that this machine sends and receives.
  machine:
    <<: *host
    profiles: [machine]
    command: machine
    network_mode: host
    pid: host
    cgroup: host
    init: false
    volumes: ["machine:/var/spool/pidcap", "probe-login:/lab/probe-login:ro", "marker:/lab/marker:ro"]
    depends_on:
      archiver: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, test, -s, /run/capturing]

volumes:
  back-end-logins:
  probe-login:
  marker:
  kafka:
  flink:
  web:
  laptop:
  machine:

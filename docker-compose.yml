# docker compose up -d --wait                                    a server and one CPU worker
# docker compose up -d --wait --scale worker=3                   more workers
# docker compose --profile gpu up -d --wait --scale worker=0     a worker on every GPU
# docker compose exec server cat /data/luthier/api_key           the key for http://127.0.0.1:8080

name: luthier

x-service: &service
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  LUTHIER_DATA_DIR: /data/luthier
  LUTHIER_STORAGE_URL: s3://luthier
  AWS_ENDPOINT: http://storage:8333
  AWS_ALLOW_HTTP: "true"
  AWS_ACCESS_KEY_ID: luthier
  HF_HOME: /data/hub
  # Taken from the shell or from .env, where set.
  HF_TOKEN:
  HF_ENDPOINT:

x-luthier: &luthier
  <<: *service
  build: {context: ., target: cpu}
  entrypoint:
    - sh
    - -ec
    - |
      export DATABASE_URL="postgres://luthier:$$(cat /secrets/postgres)@postgres:5432/luthier"
      export AWS_SECRET_ACCESS_KEY="$$(cat /secrets/storage)"
      exec luthier "$$@"
    - luthier
  depends_on:
    postgres: {condition: service_healthy}
    storage: {condition: service_healthy}

x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 5
  start_period: 2m

x-worker: &worker
  <<: *luthier
  command: [worker, --health-listen, "127.0.0.1:8081"]
  environment: *environment
  volumes: ["secrets:/secrets:ro", "worker:/data"]
  # Time to checkpoint each job and hand it back.
  stop_grace_period: 150s
  healthcheck:
    <<: *probe
    test: [CMD, curl, -fsS, "http://127.0.0.1:8081/readyz"]

services:
  # Makes the passwords on the first start. Only these containers can mount the volume that holds them.
  secrets:
    build: {context: ., target: storage}
    entrypoint:
      - sh
      - -ec
      - |
        for file in /secrets/postgres /secrets/storage; do
          [ -s "$$file" ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' > "$$file"
        done
        sync /secrets/postgres /secrets/storage
    network_mode: none
    volumes: ["secrets:/secrets"]

  postgres:
    <<: *service
    image: postgres:17-bookworm
    user: postgres
    command: [postgres, -c, listen_addresses=0.0.0.0, -c, max_connections=300]
    environment:
      POSTGRES_USER: luthier
      POSTGRES_PASSWORD_FILE: /secrets/postgres
    shm_size: 256m
    volumes: ["secrets:/secrets:ro", "postgres:/var/lib/postgresql/data"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    healthcheck:
      <<: *probe
      test: [CMD, pg_isready, --host=127.0.0.1, --username=luthier]

  # SeaweedFS. Only S3 asks for credentials, so its other parts listen inside the container alone. Beside S3 it always
  # opens a gRPC port on which anyone could add credentials, so that port demands a certificate that nobody else has.
  storage:
    <<: *service
    build: {context: ., target: storage}
    entrypoint:
      - sh
      - -ec
      - |
        export AWS_SECRET_ACCESS_KEY="$$(cat /secrets/storage)"
        openssl req -x509 -newkey ed25519 -noenc -subj /CN=storage -keyout "$$WEED_GRPC_S3_KEY" -out "$$WEED_GRPC_CA"
        {
          until curl -fs -o /dev/null http://127.0.0.1:8333/healthz; do sleep 0.2; done
          printf '%s\n' 'fs.configure -locationPrefix=/buckets/luthier/ -fsync -volumeGrowthCount=1 -apply' \
            'fs.mkdir /buckets/luthier' | weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888
        } &
        exec weed "$$@"
      - weed
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -filer.localSocket=/data/filer.sock
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.localSocket=/data/s3.sock
    environment:
      AWS_ACCESS_KEY_ID: luthier
      WEED_GRPC_CA: /data/grpc.crt
      WEED_GRPC_S3_CERT: /data/grpc.crt
      WEED_GRPC_S3_KEY: /data/grpc.key
    volumes: ["secrets:/secrets:ro", "storage:/data"]
    depends_on:
      secrets: {condition: service_completed_successfully}
    stop_grace_period: 30s
    healthcheck:
      <<: *probe
      test:
        - CMD-SHELL
        - curl -fsS http://127.0.0.1:8333/healthz && curl -fsS -o /dev/null http://127.0.0.1:8888/buckets/luthier/

  server:
    <<: *luthier
    command: [serve, --no-worker, --listen, "0.0.0.0:8080"]
    environment:
      <<: *environment
      LUTHIER_API_KEY:
      LUTHIER_PUBLIC_URL:
    ports: ["${LUTHIER_PUBLISH:-127.0.0.1:8080}:8080"]
    volumes: ["secrets:/secrets:ro", "server:/data"]
    healthcheck:
      <<: *probe
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/readyz"]

  worker: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: gpu, args: {CUDA: "${LUTHIER_CUDA:-13}"}}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  secrets:
  postgres:
  storage:
  server:
  worker:

# Postgres -> Debezium -> Kafka (Avro) -> workers -> apply -> Postgres. For trying out: one broker, and no TLS.
#   POSTGRES_PASSWORD=<letters and digits> docker compose -f deploy/compose/compose.yaml up --build
name: scd-stream

x-scd-stream: &scd-stream
  build: { context: ../.., dockerfile: deploy/Dockerfile }
  read_only: true
  cap_drop: [ALL]
  restart: on-failure
  stop_grace_period: 35s
  environment:
    SCD_LISTEN: 0.0.0.0:9464
    SHOP_URL: postgresql://postgres:${POSTGRES_PASSWORD:?choose one}@postgres/shop
    WAREHOUSE_URL: postgresql://postgres:${POSTGRES_PASSWORD}@postgres/warehouse
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9464/health')"]
    interval: 15s
    timeout: 10s
  depends_on:
    connector: { condition: service_completed_successfully }

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - ./shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, which opens only after shop.sql has run.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 60

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 10s
      timeout: 20s
      retries: 20

  registry:
    image: confluentinc/cp-schema-registry:8.0.0
    environment:
      SCHEMA_REGISTRY_HOST_NAME: registry
      SCHEMA_REGISTRY_LISTENERS: http://0.0.0.0:8081
      SCHEMA_REGISTRY_KAFKASTORE_BOOTSTRAP_SERVERS: kafka:9092
    depends_on:
      kafka: { condition: service_healthy }

  debezium:
    build:
      dockerfile_inline: |
        FROM confluentinc/cp-kafka-connect:8.0.0
        RUN confluent-hub install --no-prompt debezium/debezium-connector-postgresql:3.1.2
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
      CONNECT_BOOTSTRAP_SERVERS: kafka:9092
      CONNECT_REST_ADVERTISED_HOST_NAME: debezium
      CONNECT_PLUGIN_PATH: /usr/share/java,/usr/share/confluent-hub-components
      CONNECT_GROUP_ID: debezium
      CONNECT_CONFIG_STORAGE_TOPIC: debezium.configs
      CONNECT_OFFSET_STORAGE_TOPIC: debezium.offsets
      CONNECT_STATUS_STORAGE_TOPIC: debezium.status
      CONNECT_CONFIG_STORAGE_REPLICATION_FACTOR: 1
      CONNECT_OFFSET_STORAGE_REPLICATION_FACTOR: 1
      CONNECT_STATUS_STORAGE_REPLICATION_FACTOR: 1
      CONNECT_CONFIG_PROVIDERS: env
      CONNECT_CONFIG_PROVIDERS_ENV_CLASS: org.apache.kafka.common.config.provider.EnvVarConfigProvider
      CONNECT_KEY_CONVERTER: io.confluent.connect.avro.AvroConverter
      CONNECT_VALUE_CONVERTER: io.confluent.connect.avro.AvroConverter
      CONNECT_KEY_CONVERTER_SCHEMA_REGISTRY_URL: http://registry:8081
      CONNECT_VALUE_CONVERTER_SCHEMA_REGISTRY_URL: http://registry:8081
      # Otherwise a null becomes its column's default. AvroConverter ignores replace.null.with.default.
      CONNECT_KEY_CONVERTER_IGNORE_DEFAULT_FOR_NULLABLES: "true"
      CONNECT_VALUE_CONVERTER_IGNORE_DEFAULT_FOR_NULLABLES: "true"
    depends_on:
      kafka: { condition: service_healthy }
      postgres: { condition: service_healthy }
      registry: { condition: service_started }

  connector:
    image: curlimages/curl:8.11.1
    entrypoint: [sh, -ec]
    command:
      - |
        patient="curl --silent --show-error --fail --retry 100 --retry-delay 3 --retry-all-errors"
        $$patient http://registry:8081/subjects
        $$patient --request PUT --json @/connector.json http://debezium:8083/connectors/shop/config
    volumes:
      - ./connector.json:/connector.json:ro
    depends_on:
      debezium: { condition: service_started }

  workers:
    <<: *scd-stream
    # A fixed hostname keeps the transactional IDs, so a new container fences the old one's transactions immediately.
    hostname: workers
    command: [run, /etc/scd-stream/customer.toml, --workers, "2"]
    ports: ["127.0.0.1:9464:9464"]
    volumes:
      - ./customer.toml:/etc/scd-stream/customer.toml:ro
      - state:/var/lib/scd-stream
      - /tmp

  apply:
    <<: *scd-stream
    command: [apply, /etc/scd-stream/customer.toml]
    ports: ["127.0.0.1:9465:9464"]
    volumes:
      - ./customer.toml:/etc/scd-stream/customer.toml:ro
      - /tmp

volumes:
  postgres:
  kafka:
  state:

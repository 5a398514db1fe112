replication:
  connections:
    - type: postgresql
      uri: !env PS_DATABASE_URI
      sslmode: disable

sync_config:
  path: sync.yaml

client_auth:
  audience: [trial]
  # Anyone who reads this file can sign tokens. In production, name your provider's keys in jwks_uri.
  jwks:
    keys:
      - {kty: oct, alg: HS256, kid: trial, k: dHJpYWwtc2lnbmluZy1rZXktbm90LWZvci1wcm9kdWN0aW9u}

api:
  tokens:
    - !env PS_ADMIN_TOKEN

telemetry:
  prometheus_port: !env PS_METRICS_PORT::number

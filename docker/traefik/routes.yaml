tls:
  stores:
    default:
      defaultCertificate:
        certFile: /etc/finish-guard/tls.pem
        keyFile: /etc/finish-guard/tls.pem

http:
  routers:
    finish-guard:
      # Every path except the reports. The pattern has no ^, so it also covers any root_path.
      rule: "!PathRegexp(`(?i)(/|%2F)(metrics|status)([/.;#]|$)`)"
      tls: {}
      middlewares: [next-replica]  # never add buffering, which would delay every token
      service: finish-guard

  middlewares:
    # Retries only when a replica refuses the TCP connection.
    # Never add a status: finish-guard has already retried the request, and each attempt is billed.
    next-replica:
      retry: {attempts: 2}

  services:
    finish-guard:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:8417
          - url: http://127.0.0.1:8427
        # The interval detects a shutdown within server.lame_duck. The timeout tolerates a busy replica.
        healthCheck: {path: /readyz, interval: 1s, timeout: 10s}
        serversTransport: finish-guard

  serversTransports:
    finish-guard:
      forwardingTimeouts:
        dialTimeout: 2s
        idleConnTimeout: 60s  # below server.keep_alive

# An app with finish-guard as its sidecar. The proxy forwards the app's API key.
#   DEEPSEEK_API_KEY=sk-... docker compose -f docker/compose.yaml up --build
services:
  # No port is published, so only this project's services can connect.
  finish-guard:
    build: ..
    image: finish-guard
    environment:
      FINISH_GUARD_SERVER__LAME_DUCK: "0"  # there is no load balancer to wait for
      FINISH_GUARD_SERVER__DRAIN: "120"
    stop_grace_period: 130s  # Docker's default of 10 s would interrupt responses
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # Put your own service here. With depends_on, it starts after the sidecar and stops before it.
  app:
    image: python:3.15-slim
    command: [python, /example_app.py]
    volumes: ["./example_app.py:/example_app.py:ro"]
    user: "10002"
    environment:
      DEEPSEEK_BASE_URL: http://finish-guard:8417/v1
      DEEPSEEK_API_KEY:
    depends_on:
      finish-guard:
        condition: service_healthy

# Overrides compose.yaml to replace DeepSeek with the simulator, so no API key is needed.
#   docker compose -f docker/compose.yaml -f docker/compose.simulator.yaml up --build
services:
  simulator:
    build: ..
    command: [simulate, --host, 0.0.0.0, --port, "8418"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8418))"]
      interval: 2s
      start_period: 15s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  finish-guard:
    environment:
      FINISH_GUARD_UPSTREAM__URL: http://simulator:8418
    depends_on:
      simulator:
        condition: service_healthy

  app:
    command: [python, /example_app.py, deepseek-flash, "simulate:busy,ok", "simulate:length"]
    environment:
      DEEPSEEK_API_KEY: unused

# LiteLLM's proxy in front of finish-guard. Clients use the base URL http://127.0.0.1:4000/deepseek/v1
#   DEEPSEEK_API_KEY=sk-... LITELLM_MASTER_KEY=sk-... litellm --config litellm.yaml --host 127.0.0.1
general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY

  # A model_list would rewrite each response and end a failed stream cleanly, which some clients treat as success.
  # Every path is forwarded, so set finish-guard's reporting.port to hide its reports from clients.
  pass_through_endpoints:
    - path: /deepseek
      target: http://127.0.0.1:8417
      include_subpath: true
      auth: true
      headers:
        Authorization: Bearer os.environ/DEEPSEEK_API_KEY

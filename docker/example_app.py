"""The example app of the Compose files. Sends one request to each model that is named on the command line."""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import Request, urlopen

url = os.environ["DEEPSEEK_BASE_URL"] + "/chat/completions"
key = os.environ.get("DEEPSEEK_API_KEY") or sys.exit("Set DEEPSEEK_API_KEY, or add compose.simulator.yaml.")
headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}

for model in sys.argv[1:] or ["deepseek-flash"]:
    body = {"model": model, "messages": [{"role": "user", "content": "Where is the West Lake?"}]}
    try:
        with urlopen(Request(url, json.dumps(body).encode(), headers)) as response:
            print(f"{model}: {json.load(response)['choices'][0]['message']['content']}")
    except HTTPError as error:
        print(f"{model}: HTTP {error.code} {error.read().decode()}")

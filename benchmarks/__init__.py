"""Measures finish-guard as a real process, on loopback. Linux only. Start with `python -m benchmarks --help`.

options         the parsed command-line options
suites/         the rows of docs/benchmarks.md, and their tables
workloads       a request and its rendered response
samples         the text, conversations, documents and tools in them
upstream        a process that replays those responses
client          sends requests and verifies the responses
completions     parses a response as a client would
servers         starts a server, and reads its CPU time and memory
gateways        how finish-guard and each peer is started
peers/          the script that installs the peers, and their configuration
measure         rounds of load
report, chart   Markdown and SVG
"""

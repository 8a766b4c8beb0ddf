"""`finish-guard run -- COMMAND`: runs one command behind a private proxy.

launch            the private proxy and its keys
environment       the environment variables that direct any command to the proxy
agents            the additional configuration and the profile of each known agent
child             the child process: its terminal, signals and exit code
signal_forwarder  a process that forwards each signal once, and terminates the child if `run` is killed
summary           the summary that is printed at exit
"""

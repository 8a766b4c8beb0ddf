# Traefik in front of finish-guard replicas, with TLS and HTTP/2 towards the client. Run in this directory:
#   traefik --configFile traefik.yaml
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  clients:
    address: 127.0.0.1:8443

providers:
  file:
    filename: routes.yaml

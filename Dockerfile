# Any image with python3 (3.14 or later) and its venv module.
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
# "otel" adds the OpenTelemetry exporter.
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE config.example.toml ./
COPY proxy proxy
# Both secrets are optional. They configure a private package index, and are not stored in any layer.
RUN --mount=type=secret,id=pip-conf,target=/etc/pip.conf \
    --mount=type=secret,id=pip-ca,target=/run/secrets/pip-ca \
    if [ -s /run/secrets/pip-ca ]; then export PIP_CERT=/run/secrets/pip-ca; fi \
    && python3 -m venv /opt/finish-guard \
    && /opt/finish-guard/bin/pip install --quiet --no-cache-dir --disable-pip-version-check \
        --constraint requirements.lock ".${EXTRAS:+[$EXTRAS]}" \
    && /opt/finish-guard/bin/pip uninstall --quiet --yes pip
COPY docker/healthcheck.py /opt/finish-guard/

FROM ${BASE}
COPY --from=build /opt/finish-guard /opt/finish-guard
ENV PATH=/opt/finish-guard/bin:/usr/local/bin:/usr/bin:/bin \
    PYTHONDONTWRITEBYTECODE=1 \
    FINISH_GUARD_SERVER__HOST=0.0.0.0
# The user is numeric, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
EXPOSE 8417
HEALTHCHECK --interval=15s --timeout=10s --start-period=15s CMD ["python", "/opt/finish-guard/healthcheck.py"]
# The exec form starts no shell, so SIGTERM reaches the server and starts the drain.
ENTRYPOINT ["finish-guard"]
CMD ["serve"]

# The CPU server. See docs/deployment.md for how to run it.
FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/ritorno && /opt/ritorno/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/ritorno /opt/ritorno
# The folder exists beforehand, so that a volume mounted on it belongs to the user.
RUN useradd --create-home --uid 10001 ritorno && install -d -o ritorno /home/ritorno/.cache
USER 10001
WORKDIR /home/ritorno
ENV PATH=/opt/ritorno/bin:$PATH HEALTH_URL=http://127.0.0.1:8000/health
EXPOSE 8000
# The first start downloads the model. A proxy that is set for the hub must not get the probe.
HEALTHCHECK --start-period=10m CMD no_proxy='*' python -c \
    "import os, urllib.request; urllib.request.urlopen(os.environ['HEALTH_URL'], timeout=5)"
ENTRYPOINT ["ritorno", "serve", "--host", "0.0.0.0"]

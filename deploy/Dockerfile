# Build from the repository's root: docker build -f deploy/Dockerfile -t regfuse .
FROM python:3.14-slim-trixie

# numba's threads need OpenMP, and reports the fonts.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 fonts-noto-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md /src/
COPY deploy/hatch_build.py /src/deploy/
COPY daemon /src/daemon
COPY dicom_io /src/dicom_io
COPY pipeline /src/pipeline
# pyjpegls has no wheel for Python 3.14, so pip compiles it.
RUN apt-get update && apt-get install -y --no-install-recommends g++ \
    && pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && apt-get purge -y --auto-remove g++ && rm -rf /src /var/lib/apt/lists/* \
    && useradd --system --uid 10001 --home-dir /var/cache/regfuse regfuse \
    && install -d -o regfuse -m 700 /var/lib/regfuse /var/cache/regfuse

USER regfuse
ENV REGFUSE_CONFIG=/etc/regfuse/config.yaml
VOLUME /var/lib/regfuse /var/cache/regfuse
ENTRYPOINT ["regfuse"]
CMD ["serve"]

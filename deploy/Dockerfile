# TVTA's runtime for JetPack 6.1 and 6.2. NOT RUN: this image has never been built. docs/jetson.md has the commands.
FROM nvcr.io/nvidia/l4t-jetpack:r36.4.0

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The image has TensorRT for the system's Python alone.
RUN python3 -m venv --system-site-packages /opt/tvta
ENV PATH=/opt/tvta/bin:$PATH

COPY . /src
RUN pip install --no-cache-dir --upgrade pip \
    && pip install --no-cache-dir '/src[jetson,camera]'

# Mount the directory that contains the bundle here. Engines, the timing cache and the build log persist in it.
WORKDIR /data
ENV XDG_CACHE_HOME=/data/.cache

# `listen` shuts down cleanly on SIGINT.
STOPSIGNAL SIGINT
ENTRYPOINT ["tvta"]
CMD ["doctor"]

FROM base
# Not the mounts' own folders, which Docker would keep and Buildah 1.28 would not.
RUN mkdir -p /var/cache
RUN --mount=type=cache,target=/var/cache/packages touch /var/cache/packages/download /installed
RUN --mount=type=bind,source=src,target=/mnt cp /mnt/main.py /copied
RUN --mount=type=tmpfs,target=/mnt touch /mnt/gone

FROM base
WORKDIR /app
COPY names .
RUN cat /proc/sys/kernel/random/uuid >build-id
ENTRYPOINT ["sh", "-c", "touch /tmp/entered && exec \"$@\"", "entrypoint"]

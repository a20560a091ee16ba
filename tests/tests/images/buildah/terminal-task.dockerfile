FROM base
WORKDIR /app
COPY requirements.txt .
RUN sort requirements.txt >installed \
    && mkdir -p /logs/verifier \
    && chmod 1777 /logs
COPY . .
CMD ["sh", "-c", "sleep infinity"]

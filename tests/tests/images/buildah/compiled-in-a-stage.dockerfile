FROM base AS build
WORKDIR /build
COPY src src
RUN mkdir -p out/bin && cat src/*.py >out/bin/tool && chown app out/bin/tool && chmod 4755 out/bin/tool
RUN ln -s tool out/bin/alias

FROM base AS unused
RUN false

FROM base
COPY --from=build /build/out/ /usr/local/
COPY --from=0 --chown=app:app /build/src/main.py /opt/
ENTRYPOINT ["/usr/local/bin/tool"]

FROM base AS system
ENV LEVEL=system
WORKDIR /opt
RUN touch system doomed
CMD ["httpd"]

FROM system AS environment
WORKDIR envs
RUN rm ../doomed && echo $LEVEL >level && ln level hard

FROM environment
LABEL task=example
EXPOSE 8000
USER 1000
RUN echo "$PWD" >/tmp/folder

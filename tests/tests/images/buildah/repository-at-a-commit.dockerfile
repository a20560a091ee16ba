FROM base
ARG GIVEN
ENV TZ=Etc/UTC LANG="C.UTF-8"
RUN echo nonroot:x:1001:1001::/:/bin/sh >>/etc/passwd
COPY ["./run tests.sh", "/root/"]
COPY src /testbed
RUN sed -i "s/1/'$GIVEN'/" /testbed/main.py && chmod -R go+w /testbed/lib
WORKDIR /testbed
RUN echo "source /opt/env/activate" >/root/.bashrc

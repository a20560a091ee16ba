from base
# Before SHELL, which Docker applies to it and Buildah 1.28 does not.
ENTRYPOINT exec httpd -f
shell ["/bin/sh", "-e", "-u", "-c"]
run echo one >/order; \
    # A comment between the lines.
    echo two >>/order
RUN ["touch", "/no $SHELL here"]

FROM base
RUN mkdir -p /home/app && chown app:app /home/app
USER app:staff
WORKDIR /home/app
COPY --chown=app:staff src/ project/src/
COPY --chown=1234 requirements.txt numbered
COPY requirements.txt roots
RUN id -u >whoami && id -g >>whoami && echo $HOME >>whoami

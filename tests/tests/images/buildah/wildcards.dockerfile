FROM base
COPY src/*.py requirements.tx? /flat/
COPY --chmod=755 src/lib /modes
COPY src/link /followed
COPY src/ /kept
RUN mkdir /real && ln -s real /alias
COPY requirements.txt /alias
COPY src/main.py /kept/kept.log

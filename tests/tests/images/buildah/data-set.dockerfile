FROM base
ADD data.tgz /data
ADD requirements.txt /data/lists/
COPY data.tgz /packed/
VOLUME /results

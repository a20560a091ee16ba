#!/bin/bash
# It appends, so that an attempt fails if it can see another's files.
echo "$(sort -u names | wc -l) $UNIT" >>answer

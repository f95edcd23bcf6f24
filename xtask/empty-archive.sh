#!/bin/sh
# Stands in for another system's archiver while code is checked and not linked: it only makes the file.
for word; do
    case $word in *.a) : >"${word#-out:}" ;; esac
done

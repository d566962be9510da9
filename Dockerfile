# The default target is the image of the lab and of the chart's probe and archiver. "enricher" is the chart's Flink image.
# The tests replace each base image with a stand-in from tests/base-images.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY deploy/prerequisites deploy/
RUN deploy/prerequisites build
COPY . .
RUN make install PARTS='probe back-end lab' DESTDIR=/stage PREFIX=/usr

# The job uses Flink's internal classes, so this must be exactly flink.version of enricher/pom.xml.
FROM flink:2.2.1-java17 AS enricher
COPY --from=build /stage/usr/lib/pidcap/pidcap-enricher.jar /opt/flink/usrlib/

FROM debian:bookworm-slim
COPY deploy/prerequisites /usr/lib/pidcap/
# The JRE's postinst fails without man1, which a slim image may lack.
RUN mkdir -p /usr/share/man/man1 && /usr/lib/pidcap/prerequisites image && rm -rf /var/lib/apt/lists/* && \
    useradd --uid 9999 --no-create-home pidcap && install -d -o pidcap -g pidcap /data /lab/back-end-logins /lab/probe-login /lab/marker
COPY --from=build /stage/ /
WORKDIR /data

/** Parsers of application protocols: DNS, TLS and the line-based ones. */
package pidcap.enricher.protocol;

/** Decodes the packets of a batch into a flow table and payload samples. */
package pidcap.enricher.decode;

/** Decides which process sent or received a packet. docs/attribution.md gives the rules. */
package pidcap.enricher.attribution;

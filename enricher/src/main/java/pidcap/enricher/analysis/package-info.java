/** The connection log, the covert-channel detector and their checkpoint state. */
package pidcap.enricher.analysis;

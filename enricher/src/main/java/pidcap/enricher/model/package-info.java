/** Value types and constants that all other packages share. */
package pidcap.enricher.model;

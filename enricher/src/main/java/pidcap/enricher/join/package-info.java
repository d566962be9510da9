/** The Flink operator that joins the packet stream and the process stream of each probe run. */
package pidcap.enricher.join;

/** Verifies that a record was signed with a key that is enrolled for its host. */
package pidcap.enricher.auth;

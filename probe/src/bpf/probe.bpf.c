/* The probe's kernel half: one object, since its hooks share maps. docs/design.md tells how they fit. */

#include "capture.h"
#include "deliveries.h"

/* The kernel lends its tracing helpers only to programs that declare this. */
char LICENSE[] SEC("license") = "GPL";

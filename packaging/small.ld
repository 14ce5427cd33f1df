/* For the static glibc build, which has to fit the size budget with 0.9 MB of C library in it. */
SECTIONS {
  /* This build aborts on a panic, but rustc emits unwind tables all the same. The C library's
     stay, because its unwinder aborts without its own. */
  /DISCARD/ : { *.rcgu.o(.eh_frame .gcc_except_table .gcc_except_table.*) }

  /* The kernel maps a file in large pieces, but never across segments. This one holds what a
     client seldom or never runs, so that it does not count as the client's memory. */
  .text.server ALIGN(CONSTANT(MAXPAGESIZE)) + 2 * CONSTANT(MAXPAGESIZE) : {
    *.rcgu.o(.text.*6server* .text.*Authorizer* .text.*5grant* .text.*5issue* .text.*5tls12* .text.*3crl*
             .text.*5bcder* .text.*9roxmltree* .text.*13argh_complete* .text.*12backtrace_rs* .text.*5gimli*
             .text.*9addr2line* .text.*14rustc_demangle* .text.*11miniz_oxide*)
  }
} INSERT AFTER .fini;

//! CMS signed data, as clouds sign their documents.

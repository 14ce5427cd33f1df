//! What the package's systemd generator has found out about kubelet's unit.

use crate::base::files;
use crate::base::text::excerpt;

/// The generator writes the unit's command here if that command is not kubelet, and so cannot be given flags.
const FOREIGN_COMMAND: &str = "/run/systemd/generator/kubelet.service.d/node-authorizer-foreign-command";

/// What the operator must add to kubelet's unit, if kubelet does not get its name and its token's file from us.
pub fn missing_flags_warning() -> Option<String> {
    let command = files::read_text(FOREIGN_COMMAND.as_ref()).ok()?;
    Some(format!(
        "kubelet.service runs `{}`, which is not kubelet itself, so kubelet does not get its name and its token from \
         us; add $NODE_AUTHORIZER_KUBELET_ARGS where that unit gives kubelet its flags (as \
         $$NODE_AUTHORIZER_KUBELET_ARGS inside `sh -c`), and run `systemctl daemon-reload`",
        excerpt(&command)
    ))
}

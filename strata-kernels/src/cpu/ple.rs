pub(crate) unsafe fn run(_: &crate::ops::Ple) {
    unimplemented!()
}
